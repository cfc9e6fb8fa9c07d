def explain(d):
    return None
