"""Forecasting a layout's time and memory, and choosing the layout from that."""
