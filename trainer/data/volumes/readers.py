"""The formats of scans. Each reader's module is imported only when a file needs it, since their libraries are slow."""

# A function from a path to a `Scan`, and the endings of its files. TIFF and DICOM are also told by their contents.
READERS = {
    "fusefleet.trainer.data.volumes.nifti:open_nifti": (".nii.gz", ".nii"),
    "fusefleet.trainer.data.volumes.itk:open_itk": (".nrrd", ".nhdr", ".mha", ".mhd"),
}
VOLUME_SUFFIXES = tuple(ending for endings in READERS.values() for ending in endings)
