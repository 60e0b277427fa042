target_sources(fusemm PRIVATE config_text.cpp tiling.cpp convert.cpp counters.cpp files.cpp fork_safe_mutex.cpp interrupt.cpp json.cpp log.cpp options.cpp quantized_form.cpp tensor.cpp text.cpp)
