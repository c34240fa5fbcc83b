"""The CUDA backend. `lower` turns the core's steps into jobs of generated CUDA C++, `schedule` packs those into
launches on several streams, and `driver` compiles, captures and replays them through CuPy."""
