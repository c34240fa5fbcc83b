"""Trains an LSTM to write text, one character at a time."""
