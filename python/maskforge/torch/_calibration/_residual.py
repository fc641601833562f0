def keep_visible_order(model, order):
    pass
