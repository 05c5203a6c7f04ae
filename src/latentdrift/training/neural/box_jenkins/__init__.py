"""A Box–Jenkins model for each output, fitted by maximum likelihood.

An output is the sum of one transfer function with dead time for each input, an autocorrelated disturbance, load
changes and sensor noise. They share no poles, so a disturbance cannot be learned as a slow response to an input. The
estimate is consistent in open and in closed loop.
"""
