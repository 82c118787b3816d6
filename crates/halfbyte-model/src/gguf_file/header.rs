//! Parses a GGUF header. No count is believed until the file has shown that many bytes.

use crate::error::IoContext;
use crate::{Error, Result};
use serde_json::{Map, Value};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

/// The largest tokenizers take 16 MB, in 1.3 million values.
const MAX_HEADER_BYTES: u64 = 1 << 27;
const MAX_VALUES: u64 = 1 << 22;
const MAX_TENSORS: u64 = 1 << 18;
const MAX_AXES: u32 = 4;
const ARRAY: u32 = 9;

pub(super) struct Header {
    pub(super) keys: Map<String, Value>,
    pub(super) tensors: Vec<Declaration>,
    /// Where the tensors' data starts, and the size of the file.
    pub(super) data_start: u64,
    pub(super) size: u64,
}

pub(super) struct Declaration {
    pub(super) name: String,
    /// The innermost size first.
    pub(super) sizes: Vec<u64>,
    pub(super) type_id: u32,
    pub(super) offset: u64,
}

pub(super) fn read(path: &Path) -> Result<Header> {
    let file = File::open(path).reading(path)?;
    let size = file.metadata().reading(path)?.len();
    let mut parser = Parser { path, file: BufReader::new(file), size, at: 0, values: 0 };
    match &parser.bytes()? {
        b"GGUF" => {}
        b"vers" => {
            return Err(Error::malformed(path, "this is a Git LFS pointer; run `git lfs pull`"));
        }
        _ => return Err(Error::damaged(path, "this is not GGUF")),
    }
    let version = parser.u32()?;
    if !(2..=3).contains(&version) {
        return Err(Error::Unsupported(format!(
            "{}: halfbyte reads versions 2 and 3 of little-endian GGUF, not {version}; name the \
             model that it was made from",
            path.display()
        )));
    }
    let (tensor_count, key_count) = (parser.u64()?, parser.u64()?);
    if tensor_count > MAX_TENSORS {
        return Err(parser.fault(format!("it claims {tensor_count} tensors")));
    }
    let mut keys = Map::new();
    for _ in 0..key_count {
        let (key, kind) = (parser.text()?, parser.u32()?);
        if keys.insert(key.clone(), parser.value(kind)?).is_some() {
            return Err(parser.fault(format!("it has {key:.60?} twice")));
        }
    }
    let tensors = (0..tensor_count).map(|_| parser.declaration()).collect::<Result<_>>()?;
    let alignment = keys.get("general.alignment").map_or(Some(32), Value::as_u64);
    let alignment = alignment.filter(|size| size.is_power_of_two() && *size <= MAX_HEADER_BYTES);
    let alignment = alignment.ok_or_else(|| parser.fault("its alignment is no power of two"))?;
    Ok(Header { keys, tensors, data_start: parser.at.next_multiple_of(alignment), size })
}

struct Parser<'a> {
    path: &'a Path,
    file: BufReader<File>,
    size: u64,
    at: u64,
    values: u64,
}

impl Parser<'_> {
    fn fault(&self, why: impl std::fmt::Display) -> Error {
        Error::damaged(self.path, format!("the header is invalid: {why}"))
    }

    fn claim(&mut self, bytes: u64) -> Result<()> {
        self.at = self.at.saturating_add(bytes);
        if self.at > self.size {
            return Err(Error::damaged(
                self.path,
                "the file is truncated, or its header is invalid",
            ));
        }
        if self.at > MAX_HEADER_BYTES {
            Err(self.fault("it is larger than 128 MiB"))
        } else {
            Ok(())
        }
    }

    fn bytes<const LEN: usize>(&mut self) -> Result<[u8; LEN]> {
        self.claim(LEN as u64)?;
        let mut bytes = [0; LEN];
        self.file.read_exact(&mut bytes).reading(self.path)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Result<String> {
        let len = self.u64()?;
        self.claim(len)?;
        let mut bytes = vec![0; len as usize];
        self.file.read_exact(&mut bytes).reading(self.path)?;
        String::from_utf8(bytes).map_err(|_| self.fault("a text is not UTF-8"))
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err(self.fault(format!("it has more than {MAX_VALUES} values")));
        }
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f64::from(f32::from_le_bytes(self.bytes()?)).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text()?.into(),
            ARRAY => {
                let (kind, count) = (self.u32()?, self.u64()?);
                if kind == ARRAY || count > MAX_VALUES {
                    return Err(self.fault("an array is nested or too long"));
                }
                (0..count).map(|_| self.value(kind)).collect::<Result<_>>()?
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(self.fault(format!("a value has the unknown type {kind}"))),
        })
    }

    fn declaration(&mut self) -> Result<Declaration> {
        let (name, axes) = (self.text()?, self.u32()?);
        if !(1..=MAX_AXES).contains(&axes) {
            return Err(self.fault(format!("{name:.60?} has {axes} axes")));
        }
        let sizes = (0..axes).map(|_| self.u64()).collect::<Result<_>>()?;
        Ok(Declaration { name, sizes, type_id: self.u32()?, offset: self.u64()? })
    }
}
