"""Devices: choosing and setting up the one at hand, and the data sheets of the others."""
