"""The generation loop under the decorator and `gs.Engine`. It knows nothing of transformers."""
