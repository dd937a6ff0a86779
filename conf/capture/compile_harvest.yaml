name: compile_harvest
