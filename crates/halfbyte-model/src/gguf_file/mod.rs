//! A GGUF file's keys and tensors, and the files that transformers would have in their place.

mod companions;
mod header;
mod vocabulary;

pub(crate) use companions::write_companions;

use crate::error::IoContext;
use crate::settings::Settings;
use crate::{Error, Format, Result, Scheme};
use halfbyte::format::FloatType;
use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

/// ggml's types that halfbyte does not decode, by their ids.
const OTHER_TYPES: &[(u32, &str)] = &[
    (10, "Q2_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
];

pub(crate) struct GgufFile {
    /// Their path is that of the first part.
    pub(crate) keys: Settings,
    pub(crate) tensors: BTreeMap<String, StoredTensor>,
    pub(crate) parts: Vec<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum TensorType {
    Float(FloatType),
    Quantized(Scheme),
}

pub(crate) struct StoredTensor {
    pub(crate) kind: TensorType,
    /// The size of the innermost axis, and the number of values.
    pub(crate) width: usize,
    pub(crate) len: usize,
    pub(crate) part: usize,
    pub(crate) offset: u64,
}

impl TensorType {
    fn from_id(id: u32) -> Option<Self> {
        match id {
            0 => return Some(Self::Float(FloatType::F32)),
            1 => return Some(Self::Float(FloatType::F16)),
            30 => return Some(Self::Float(FloatType::Bf16)),
            _ => {}
        }
        let mut schemes = Format::ALL.iter().filter_map(|&format| Scheme::new(format));
        schemes
            .find(|scheme| scheme.in_gguf().is_some_and(|kind| kind.id == id))
            .map(Self::Quantized)
    }

    /// The values and the bytes of a block.
    fn block(self) -> (usize, usize) {
        match self {
            Self::Float(kind) => (1, kind.bytes()),
            Self::Quantized(scheme) => {
                let stored = scheme.in_gguf().expect("the type came from its id");
                (stored.block_len, stored.block_bytes)
            }
        }
    }

    /// The size of `len` values, which must be whole blocks.
    pub(crate) fn bytes(self, len: usize) -> usize {
        (len / self.block().0).saturating_mul(self.block().1)
    }
}

impl GgufFile {
    /// Opens the file `name`, with its other parts if it is split. `find` gives a part's path.
    pub(crate) fn open(name: &str, find: impl Fn(&str) -> Result<PathBuf>) -> Result<Self> {
        let mut file = Self { keys: Settings::default(), tensors: BTreeMap::new(), parts: vec![] };
        let names = part_names(name);
        for name in &names {
            let path = find(name)?;
            let mut header = header::read(&path)?;
            if file.parts.is_empty() {
                file.keys = Settings::empty(&path);
                file.keys.values = std::mem::take(&mut header.keys);
                let count: usize = file.keys.get("split.count")?.unwrap_or(1);
                if count.max(1) != names.len() {
                    let remedy =
                        "name the parts as llama-gguf-split does, NAME-00001-of-00002.gguf";
                    return Err(file
                        .keys
                        .unsupported("split.count", format!("its name disagrees; {remedy}")));
                }
            }
            for declaration in &header.tensors {
                let tensor = locate(&path, &header, declaration, file.parts.len())?;
                if file.tensors.insert(declaration.name.clone(), tensor).is_some() {
                    return Err(Error::damaged(
                        &path,
                        format!("{:.60?} is there twice", declaration.name),
                    ));
                }
            }
            file.parts.push(path);
        }
        Ok(file)
    }

    /// The scheme of most of the quantized values, if there are any.
    pub(crate) fn main_scheme(&self) -> Option<Scheme> {
        let schemes = self.tensors.values().filter_map(|tensor| match tensor.kind {
            TensorType::Quantized(scheme) => Some((scheme, tensor.len)),
            TensorType::Float(_) => None,
        });
        Scheme::commonest(schemes)
    }

    /// The values of a short vector in f32, if the file has it.
    pub(crate) fn vector(&self, name: &str) -> Result<Option<Vec<f32>>> {
        const MAX_LEN: usize = 1 << 16;
        let Some(tensor) = self.tensors.get(name) else { return Ok(None) };
        let path = &self.parts[tensor.part];
        if tensor.kind != TensorType::Float(FloatType::F32) || tensor.len > MAX_LEN {
            return Err(Error::damaged(path, format!("`{name}` is not a short vector in F32")));
        }
        let mut file = std::fs::File::open(path).reading(path)?;
        let mut values = vec![0.0; tensor.len];
        file.seek(SeekFrom::Start(tensor.offset)).reading(path)?;
        file.read_exact(bytemuck::cast_slice_mut(&mut values)).reading(path)?;
        Ok(Some(values))
    }
}

/// All the parts of `NAME-00002-of-00003.gguf`, or else the name alone.
fn part_names(name: &str) -> Vec<String> {
    let parts = || {
        let (front, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = front.rsplit_once('-')?;
        let parse = |digits: &str| digits.parse::<u16>().ok().filter(|_| digits.len() == 5);
        let (number, total) = (parse(number)?, parse(count)?);
        let names = (1..=total).map(|number| format!("{stem}-{number:05}-of-{count}.gguf"));
        (1..=total).contains(&number).then(|| names.collect())
    };
    parts().unwrap_or_else(|| vec![name.into()])
}

fn locate(
    path: &Path,
    header: &header::Header,
    declaration: &header::Declaration,
    part: usize,
) -> Result<StoredTensor> {
    let header::Declaration { name, sizes, type_id, offset } = declaration;
    let name = format!("{:.60}", name.escape_debug().to_string());
    let Some(kind) = TensorType::from_id(*type_id) else {
        let known = OTHER_TYPES.iter().find(|(id, _)| id == type_id);
        let kind = known.map_or(format!("of type {type_id}"), |(_, name)| name.to_string());
        return Err(Error::Unsupported(format!(
            "{}: `{name}` is {kind}, which halfbyte does not decode; use a file from Q3_K_S to \
             Q8_0, IQ4_XS or IQ4_NL",
            path.display()
        )));
    };
    let len = sizes.iter().try_fold(1, |len: usize, &size| len.checked_mul(size.try_into().ok()?));
    let width = sizes[0] as usize;
    let Some(len) = len.filter(|&len| len > 0 && width.is_multiple_of(kind.block().0)) else {
        return Err(Error::damaged(path, format!("`{name}` has the impossible shape {sizes:?}")));
    };
    let offset = header.data_start.saturating_add(*offset);
    if offset.saturating_add(kind.bytes(len) as u64) > header.size {
        return Err(Error::damaged(path, format!("the file is truncated inside `{name}`")));
    }
    Ok(StoredTensor { kind, width, len, part, offset })
}
