_target_: oscillator.Spring
dt: 0.02
noise: 2.0
