set(TARGET ggml-rpc-server)
add_custom_target(${TARGET}
    COMMAND ${CMAKE_COMMAND} -E make_directory bin
    COMMAND ${CMAKE_COMMAND} -E copy llama-server.sh bin/${TARGET}
    WORKING_DIRECTORY ${CMAKE_BINARY_DIR})
