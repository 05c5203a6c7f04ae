"""Smoothers: the state at each row, given later rows too."""
