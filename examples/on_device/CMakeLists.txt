# A project of its own, which needs neither PyTorch nor onnx_grad_ext. See docs/running.md.
cmake_minimum_required(VERSION 3.21)
project(train LANGUAGES CXX)

# Its own package file names the wrong folder of headers in conda-forge's build.
find_path(ORT_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(train train.cpp)
target_compile_features(train PRIVATE cxx_std_20)
target_include_directories(train PRIVATE ${ORT_INCLUDE})
# conda-forge's build needs the newer C++ library that lies beside it.
cmake_path(GET ORT_LIBRARY PARENT_PATH folder)
target_link_directories(train PRIVATE ${folder})
target_link_libraries(train PRIVATE ${ORT_LIBRARY} nlohmann_json::nlohmann_json)
