"""The engine that runs the whole forward pass in woq's C++ decoder."""
