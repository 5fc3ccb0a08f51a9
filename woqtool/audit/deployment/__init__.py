"""The audit of a deployment: does a running server answer as the file that it is said to serve?"""
