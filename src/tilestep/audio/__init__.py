"""Whole models of amplifiers and effects, from the files of Neural Amp Modeler, RTNeural and GuitarML."""

from tilestep.audio.model import Model, load

__all__ = ["Model", "load"]
