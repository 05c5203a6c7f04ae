# The EMPS positioning axis, in SI units. Except for `gain`, which is known, these are rough starting values.
_target_: plants.Carriage
dt: 0.001
gain: 35.15065188
mass: 10.0
viscous_friction: 10.0
dry_friction: 1.0
offset: 0.0
diffusion: [0.0, 1.0e-4]
sensor_variance: 1.0e-12
x0_mean: [0.0, 0.0]
x0_variance: [1.0, 1.0]
