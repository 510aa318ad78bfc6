# How every target of the project is compiled.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER AND NOT MSVC)
  # Without these settings ccache passes over whatever uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_DEPEND=1
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
    ${CCACHE_PROGRAM})
endif()

if(ONNX_GRAD_EXT_SANITIZE)
  # The vptr check needs the type information of classes that libtorch does not export.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -fno-omit-frame-pointer -g1)
  add_link_options(${sanitizers})
endif()

# Even precompiled, libtorch's headers cost several seconds in each file that includes them.
function(oge_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

# oge_configure(TARGET OPTIMISE 0|1|2 [PRECOMPILE HEADER] [BY_FOLDER])
# The level applies unless a CMAKE_BUILD_TYPE is chosen. BY_FOLDER compiles each folder's files as
# one, so their private names must differ.
function(oge_configure target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "BY_FOLDER" "OPTIMISE;PRECOMPILE" "")
  if(arg_BY_FOLDER)
    oge_compile_by_folder(${target})
  endif()
  target_include_directories(${target} PRIVATE
    ${PROJECT_SOURCE_DIR}/csrc ${PROJECT_SOURCE_DIR}/csrc/include)
  # In a debug build too: libtorch is built so, and the layout of RecordFunction depends on it.
  target_compile_definitions(${target} PRIVATE NDEBUG)
  if(arg_PRECOMPILE)
    target_precompile_headers(${target} PRIVATE ${PROJECT_SOURCE_DIR}/${arg_PRECOMPILE})
  endif()
  if(MSVC)
    target_compile_options(${target} PRIVATE /bigobj /utf-8 /permissive-)
    target_compile_definitions(${target} PRIVATE NOMINMAX)
    return()
  endif()
  target_compile_options(${target} PRIVATE -Wall -Wno-unknown-pragmas -fvisibility-inlines-hidden)
  if(NOT CMAKE_BUILD_TYPE AND NOT ONNX_GRAD_EXT_SANITIZE)
    target_compile_options(${target} PRIVATE -O${arg_OPTIMISE})
  endif()
endfunction()
