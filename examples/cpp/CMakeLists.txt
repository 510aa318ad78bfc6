# A project of its own. From the root of the checkout, with the Python package installed:
#   prefix=$(python -c 'import onnx_grad_ext; print(onnx_grad_ext.cmake_prefix_path)')
#   cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH="$prefix"
#   cmake --build build/example && build/example/forces forces.onnx
cmake_minimum_required(VERSION 3.21)
project(forces LANGUAGES CXX)

find_package(onnx_grad_ext REQUIRED COMPONENTS writer)

add_executable(forces forces.cpp)
target_link_libraries(forces PRIVATE onnx_grad_ext::writer)
