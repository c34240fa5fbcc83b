# A project of its own, built against an installed gradloom.
cmake_minimum_required(VERSION 3.20)
project(spirals LANGUAGES CXX)

find_package(gradloom 0.1 REQUIRED)
add_executable(spirals spirals.cpp)
target_link_libraries(spirals PRIVATE gradloom::gradloom)
