"""Export of scenarios to OpenSCENARIO and OpenDRIVE files."""
