# The Cascaded Tanks, in volts and seconds. These are rough starting values.
_target_: plants.Tanks
dt: 4.0
pump_gain: 0.04
upper_drain: 0.05
upper_loss: 0.0
lower_drain: 0.05
lower_loss: 0.0
outlet_level: 0.0
area_ratio: 1.0
overflow_gain: 0.5
diffusion: [1.0e-8, 1.0e-8]  # negligible, so that the fit minimises the error of a free run
sensor_variance: 0.1
x0_mean: [5.0, 5.0]
x0_variance: [4.0, 4.0]
