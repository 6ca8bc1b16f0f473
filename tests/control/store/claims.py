from paft.control.store.interface import Claim


def take_over(store, address, holder=""):
    return store.claim(Claim(store.look().claim.epoch + 1, address, holder))
