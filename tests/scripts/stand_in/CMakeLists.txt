# Stands in for llama.cpp: the same target and output path, and a "server" that prints its build settings.
cmake_minimum_required(VERSION 3.14)
project(stand_in NONE)

if(NOT DEFINED LLAMA_BUILD_NUMBER)
    execute_process(COMMAND git rev-list --count HEAD WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
        OUTPUT_VARIABLE LLAMA_BUILD_NUMBER OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(GGML_RPC)
    add_subdirectory(tools/rpc)
endif()
set(HIP "$ENV{HIPCXX} $ENV{HIP_PATH}")

configure_file(llama-server.in llama-server.sh @ONLY)
add_custom_target(llama-server
    COMMAND ${CMAKE_COMMAND} -E make_directory bin
    COMMAND ${CMAKE_COMMAND} -E copy llama-server.sh bin/llama-server)
add_custom_target(another-tool ALL COMMAND ${CMAKE_COMMAND} -E false)
