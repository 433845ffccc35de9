_target_: coordinates.TopCoordinates
power: 1.0
limit: .inf
