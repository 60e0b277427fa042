target_sources(fusemm PRIVATE array.cpp npy.cpp safetensors.cpp shards.cpp)
