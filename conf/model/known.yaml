# The simulator's own equations.
{}
