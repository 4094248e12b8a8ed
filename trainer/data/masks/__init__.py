"""Masks: which values they hold, which class each value stands for, and the way back for a prediction."""
