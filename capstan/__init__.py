"""Capstan: pretrain small decoder language models."""
