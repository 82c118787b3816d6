//! Unpacks gzip, and refuses other containers by their names.

use crate::error::IoContext;
use crate::{Error, Result};
use flate2::read::MultiGzDecoder;
use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;

const GZIP: &[u8] = b"\x1f\x8b";
const EXPORT: &str = "export it as JSON Lines, such as with `Dataset.to_json` of Python's datasets";
const UNPACK: &str = "unpack it first; only gzip is read as it is";
const SAVE: &str = "save its text as a .txt file";

/// A format's name, the offset and bytes of its signature, and a remedy.
const FOREIGN: &[(&str, usize, &[u8], &str)] = &[
    ("Parquet", 0, b"PAR1", EXPORT),
    ("Arrow", 0, b"ARROW1", EXPORT),
    ("Arrow", 0, b"\xff\xff\xff\xff", EXPORT),
    ("Avro", 0, b"Obj\x01", EXPORT),
    ("SQLite", 0, b"SQLite format 3\0", EXPORT),
    ("HDF5", 0, b"\x89HDF", EXPORT),
    ("a NumPy array", 0, b"\x93NUMPY", EXPORT),
    ("a Python pickle", 0, b"\x80\x04\x95", EXPORT),
    ("a Python pickle", 0, b"\x80\x05\x95", EXPORT),
    ("gzip inside gzip", 0, GZIP, UNPACK),
    ("Zstandard", 0, b"\x28\xb5\x2f\xfd", UNPACK),
    ("xz", 0, b"\xfd7zXZ\0", UNPACK),
    ("bzip2", 4, b"1AY&SY", UNPACK),
    ("LZ4", 0, b"\x04\x22\x4d\x18", UNPACK),
    ("a 7z archive", 0, b"7z\xbc\xaf", UNPACK),
    ("a tar archive", 257, b"ustar\0", UNPACK),
    ("a tar archive", 257, b"ustar  \0", UNPACK),
    ("a ZIP archive or an office document", 0, b"PK\x03\x04", "unpack it, or save it as text"),
    ("PDF", 0, b"%PDF-", SAVE),
    ("RTF", 0, b"{\\rtf", SAVE),
    ("a Git LFS pointer", 0, b"version https://git-lfs", "run `git lfs pull`"),
];

/// The bytes of the file, unpacked.
pub(crate) fn open(path: &Path) -> Result<Box<dyn Read>> {
    if path.is_dir() {
        return Err(Error::malformed(path, "this is a folder; name one file in it"));
    }
    let mut rest: Box<dyn Read> = Box::new(File::open(path).reading(path)?);
    let mut start = read_start(&mut rest, path)?;
    if start.starts_with(GZIP) {
        rest = Box::new(MultiGzDecoder::new(Cursor::new(start).chain(rest)));
        start = read_start(&mut rest, path)?;
    }
    for &(name, offset, signature, remedy) in FOREIGN {
        if start.get(offset..).is_some_and(|bytes| bytes.starts_with(signature)) {
            let problem = format!("this is {name}, which halfbyte does not read; {remedy}");
            return Err(Error::malformed(path, problem));
        }
    }
    Ok(Box::new(Cursor::new(start).chain(rest)))
}

fn read_start(reader: impl Read, path: &Path) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    reader.take(512).read_to_end(&mut start).map_err(|cause| failure(path, cause))?;
    Ok(start)
}

/// An error in reading what [`open`] returns. One that is not the system's is gzip's.
pub(crate) fn failure(path: &Path, cause: std::io::Error) -> Error {
    if cause.raw_os_error().is_some() {
        return Error::Read { path: path.into(), cause };
    }
    Error::malformed(path, format!("the gzip data is damaged ({cause}); download it again"))
}
