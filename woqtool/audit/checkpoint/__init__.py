"""The stages of the audit that apply to woq's own format."""
