#include "gradloom/autodiff/contributions.h"

#include <algorithm>
#include <map>

#include "gradloom/ops/assembly.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/matmul.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

// Joining copies both factors, which pays while they are thinner than this.
constexpr int64_t kShallowProduct = 256;

// Replaces assemblies along one axis by a single one, as far as their pieces do not overlap.
Tensors merge_assemblies(const Tensors& terms) {
  Tensors rest;
  std::map<int64_t, Tensor> pieces;
  int64_t axis = -1;
  for (const Tensor& term : terms) {
    if (term.made_by(kAssemble) && term.inputs().size() == 1 && term.input(0).count() > 0) {
      if (axis < 0) axis = term.attrs().one("axis");
      const int64_t start = term.attrs().one("starts"), size = term.input(0).size(axis);
      const auto next = pieces.lower_bound(start);
      const bool same_axis = term.attrs().one("axis") == axis;
      if (same_axis && next != pieces.end() && next->first == start && next->second.size(axis) == size) {
        next->second = next->second + term.input(0);
        continue;
      }
      if (same_axis && (next == pieces.end() || start + size <= next->first) &&
          (next == pieces.begin() || std::prev(next)->first + std::prev(next)->second.size(axis) <= start)) {
        pieces[start] = term.input(0);
        continue;
      }
    }
    rest.push_back(term);
  }
  if (pieces.empty()) return rest;
  Ints starts;
  Tensors ordered;
  for (const auto& [start, piece] : pieces) {
    starts.push_back(start);
    ordered.push_back(piece);
  }
  rest.push_back(assemble(ordered, axis, starts, terms[0].size(axis)));
  return rest;
}

// The sum of a[i] @ b[i] is one product of all a and all b, joined along the axis that is summed over.
Tensors merge_products(const Tensors& terms, bool as_transposed) {
  Tensors rest, lefts, rights;
  // Contributions arrive last use first. In forward order, the joined factors often equal a tensor that exists anyway.
  for (auto term = terms.rbegin(); term != terms.rend(); ++term) {
    const Tensor& product = as_transposed && term->made_by(kPermute) ? term->input(0) : *term;
    if (product.made_by(kMatmul) && product.rank() == 2 && product.is(*term) != as_transposed &&
        product.input(1).size(0) < kShallowProduct) {
      lefts.push_back(transposed(product.input(0)));
      rights.push_back(product.input(1));
    } else {
      rest.push_back(*term);
    }
  }
  if (lefts.size() < 3) return terms;
  const Tensor joined = matmul(swapaxes(concat(lefts, 0), 0, 1), concat(rights, 0));
  rest.push_back(as_transposed ? transposed(joined) : joined);
  return rest;
}

}  // namespace

Tensor sum_contributions(const Tensors& contributions) {
  if (contributions.size() == 1) return contributions[0];
  const Tensors terms = merge_products(merge_products(merge_assemblies(contributions), false), true);
  Tensor total = terms[0];
  if (terms.size() > 2) total = as_float32(total);
  for (size_t i = 1; i < terms.size(); ++i) total = total + terms[i];
  return astype(total, terms[0].dtype());
}

}  // namespace gradloom
