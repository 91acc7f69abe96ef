"""Turn a store's rows into examples for a probe, and hand them to scikit-learn, torch and SentEval."""
