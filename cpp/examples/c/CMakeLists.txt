# A C project of its own, built against an installed gradloom.
cmake_minimum_required(VERSION 3.20)
project(train LANGUAGES C)

find_package(gradloom 0.1 REQUIRED)
add_executable(train train.c)
target_link_libraries(train PRIVATE gradloom::gradloom)
