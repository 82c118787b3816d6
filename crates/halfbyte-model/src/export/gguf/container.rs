//! GGUF's header: typed keys, then the tensors' names, shapes and offsets.

use crate::Scheme;
use crate::architecture::gguf::Field;
use std::ops::Range;

const VERSION: u32 = 3;
const ALIGNMENT: u64 = 32;

pub(super) type Fields = Vec<(String, Field)>;

/// A tensor type: its id, and the values and bytes of a block.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Kind(u32, usize, usize);

impl Kind {
    pub(super) const F32: Self = Self(0, 1, 4);
    pub(super) const F16: Self = Self(1, 1, 2);
    pub(super) const BF16: Self = Self(30, 1, 2);

    pub(super) fn of(scheme: Scheme) -> Self {
        let stored = scheme.in_gguf().expect("the layout holds the scheme");
        Self(stored.id, stored.block_len, stored.block_bytes)
    }
}

pub(super) struct Declaration {
    pub(super) name: String,
    pub(super) kind: Kind,
    /// The outermost size first.
    pub(super) shape: Vec<usize>,
}

/// The padded header, and where in the file each tensor lies. The file ends on an aligned size.
pub(super) fn lay_out(fields: &Fields, tensors: &[Declaration]) -> (Vec<u8>, Vec<Range<u64>>, u64) {
    let mut header = Header(b"GGUF".into());
    header.u32(VERSION).len(tensors.len()).len(fields.len());
    for (key, field) in fields {
        header.text(key).field(field);
    }
    let mut ranges = Vec::new();
    let mut end = 0;
    for Declaration { name, kind: Kind(id, block, bytes), shape } in tensors {
        header.text(name).u32(shape.len() as u32);
        shape.iter().rev().fold(&mut header, |header, &size| header.len(size));
        header.u32(*id).bytes(&u64::to_le_bytes(end));
        let size = (shape.iter().product::<usize>() / block * bytes) as u64;
        ranges.push(end..end + size);
        end = (end + size).next_multiple_of(ALIGNMENT);
    }
    let start = (header.0.len() as u64).next_multiple_of(ALIGNMENT);
    header.0.resize(start as usize, 0);
    (
        header.0,
        ranges.iter().map(|range| start + range.start..start + range.end).collect(),
        start + end,
    )
}

struct Header(Vec<u8>);

impl Header {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn len(&mut self, value: usize) -> &mut Self {
        self.bytes(&(value as u64).to_le_bytes())
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.len(text.len()).bytes(text.as_bytes())
    }

    fn field(&mut self, field: &Field) -> &mut Self {
        let [u32_id, i32_id, f32_id, bool_id, text_id, array_id] = [4, 5, 6, 7, 8, 9];
        match field {
            Field::U32(value) => self.u32(u32_id).u32(*value as u32),
            Field::I32(value) => self.u32(i32_id).bytes(&value.to_le_bytes()),
            Field::F32(value) => self.u32(f32_id).u32(value.to_bits()),
            Field::Bool(value) => self.u32(bool_id).bytes(&[u8::from(*value)]),
            Field::Text(text) => self.u32(text_id).text(text),
            Field::Texts(list) => {
                list.iter().fold(self.u32(array_id).u32(text_id).len(list.len()), |writer, text| {
                    writer.text(text)
                })
            }
            Field::Bools(list) => {
                let bytes = Vec::from_iter(list.iter().copied().map(u8::from));
                self.u32(array_id).u32(bool_id).len(list.len()).bytes(&bytes)
            }
            Field::I32s(list) => {
                self.u32(array_id).u32(i32_id).len(list.len()).bytes(bytemuck::cast_slice(list))
            }
            Field::F32s(list) => {
                self.u32(array_id).u32(f32_id).len(list.len()).bytes(bytemuck::cast_slice(list))
            }
        }
    }
}
