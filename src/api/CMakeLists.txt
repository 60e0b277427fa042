target_sources(fusemm PRIVATE aliasing.cpp backends.cpp blas.cpp c_api.cpp cache.cpp compressed_config.cpp
                              compressed_tensors.cpp dlpack.cpp function.cpp gradient.cpp packed.cpp
                              quantize.cpp quantized.cpp quantized_files.cpp
                              region.cpp scaling.cpp specialization.cpp variant.cpp)
