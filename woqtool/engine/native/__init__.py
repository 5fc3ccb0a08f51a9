"""The engine whose forward pass is C++: its families, their configs and its two back ends."""
