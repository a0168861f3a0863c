"""Each layer's options, parameter shapes, initialisers and maths, free of any framework."""
