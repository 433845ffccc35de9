def rank_coordinates(states, power):
    return (states.var(0) ** power).argsort(descending=True)
