"""The one definition of "memorized", for the study, the audit and knock-outs alike."""
