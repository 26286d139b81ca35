cmake_minimum_required(VERSION 3.24)

# Machine code for Ampere, Ada and Hopper, and PTX for what comes after. CUDAARCHS overrides it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
project(hoifast LANGUAGES CXX CUDA)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF) # nothing to gain here, and nvcc's objects do not take it

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_cuda csrc/binding.cpp csrc/attention_masks.cu)
target_include_directories(_cuda PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
