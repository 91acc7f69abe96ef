"""The torch back end. Its modules import torch, so `choose.py` imports them only when they are needed."""
