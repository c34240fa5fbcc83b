#!/bin/sh
# Makes sure that the compiler finds <doctest/doctest.h>, in the system's folders or in DIR/usr/include.
# It unpacks Debian's package there, which needs no root and changes nothing outside DIR.
set -eu
mkdir -p "${1:?usage: find_doctest.sh DIR}"
cd "$1"
if echo '#include <doctest/doctest.h>' | ${CXX:-c++} -Iusr/include -E -x c++ - >/dev/null 2>&1; then
  exit 0
fi
if ! command -v apt-get >/dev/null; then
  echo "The C++ tests need doctest: install it with your package manager." >&2
  exit 1
fi
if ! apt-get download -qq doctest-dev 2>/dev/null; then
  # The system's package lists are missing or stale, and only root could update them.
  mkdir -p lists/partial cache
  set -- -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache"
  apt-get "$@" update
  apt-get "$@" download doctest-dev
fi
dpkg-deb --extract doctest-dev_*.deb .
rm -rf doctest-dev_*.deb lists cache
