"""Data sets: opening and checking them, and choosing each step's samples. Only loading needs the compiler."""
