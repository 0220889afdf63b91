from .entry_point import run_program

run_program()
