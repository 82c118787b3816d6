//! Finds a quantized matrix from a checkpoint's headers, and reads it.

use super::header::{MAX_SIDE, check_shape, fetch};
use super::storage::TAG;
use super::{
    InputScales, MatrixHeader, Quantized, Storage, Tensor, Tensors, bitsandbytes, compressed,
};
use crate::scheme::float_type;
use crate::settings::Settings;
use crate::{Layout, Result, Scheme};
use halfbyte::format::{FloatType, Nvfp4, Packed};
use safetensors::Dtype;

const MAX_TAG_BYTES: usize = 1 << 12;

/// A quantized matrix whose tensors all exist and fit each other.
#[derive(Clone)]
pub(crate) struct StoredMatrix {
    pub(crate) header: MatrixHeader,
    storage: Storage,
    /// The weights, the codes first.
    parts: Vec<Tensor>,
    tag: Option<Tensor>,
    input_scale: Option<Tensor>,
}

impl Storage {
    /// The codes of `module`, if it is quantized.
    pub(super) fn codes<'a>(self, tensors: &'a Tensors, module: &str) -> Option<&'a Tensor> {
        let get = |leaf: &str| tensors.get(&format!("{module}.{leaf}"));
        match self.layout {
            Layout::ModelOpt => get("weight").filter(|codes| codes.dtype == Dtype::U8),
            Layout::Bitsandbytes => get("weight")
                .filter(|codes| codes.dtype == Dtype::U8 || get("weight.absmax").is_some()),
            Layout::CompressedTensors | Layout::Halfbyte | Layout::Gguf | Layout::Dense => {
                get("weight_packed")
            }
        }
    }

    /// Finds the other tensors that go with `codes`. `expected` is the matrix's shape, which is
    /// used only if they do not tell.
    pub(super) fn locate(
        self,
        tensors: &Tensors,
        codes: &Tensor,
        expected: Option<(usize, usize)>,
    ) -> Result<StoredMatrix> {
        if self.layout == Layout::Bitsandbytes {
            let (header, parts) = bitsandbytes::locate(tensors, codes)?;
            return Ok(StoredMatrix { header, storage: self, parts, tag: None, input_scale: None });
        }
        let module = codes.module();
        let get = |leaf: &str| tensors.get(&format!("{module}.{leaf}"));
        let tag = get(TAG).filter(|_| matches!(self.layout, Layout::Halfbyte | Layout::Gguf));
        let scheme = match tag {
            Some(tag) => read_tag(tag)?,
            None if self.is_mixed => compressed::scheme_of(codes, get("weight_scale")),
            None => self.scheme,
        };
        let (scheme, shape) = match (self.layout, scheme, &codes.shape[..], expected) {
            (Layout::CompressedTensors, Scheme::Blockwise(_), ..) => {
                compressed::locate_int4(tensors, codes)?
            }
            (.., &[rows, bytes], _) => (scheme, (rows, scheme.columns_in(bytes.min(MAX_SIDE)))),
            (.., [_], Some(shape)) => (scheme, shape),
            _ => {
                return Err(codes.fault(format!("has shape {:?}, which is no matrix", codes.shape)));
            }
        };
        check_shape(codes, shape)?;
        let ends = get("weight_max").or(get("weight_scale"));
        let end_type = ends.and_then(|ends| float_type(ends.dtype)).unwrap_or(FloatType::F32);
        let mut header =
            MatrixHeader { module: module.into(), shape, scheme, end_type, has_input_scale: false };
        let parts =
            self.weight_entries(&header).into_iter().map(|entry| fetch(tensors, codes, &entry));
        let parts = parts.collect::<Result<_>>()?;

        let entry = self.input_scale_entry(&header);
        header.has_input_scale = match self.input_scales {
            InputScales::None => false,
            InputScales::Some => scheme == Scheme::Nvfp4 && tensors.contains_key(&entry.name),
            InputScales::All => scheme == Scheme::Nvfp4,
        };
        let input_scale =
            header.has_input_scale.then(|| fetch(tensors, codes, &entry)).transpose()?;
        Ok(StoredMatrix { header, storage: self, parts, tag: tag.cloned(), input_scale })
    }
}

fn read_tag(tag: &Tensor) -> Result<Scheme> {
    let mut description = Settings::empty(tag.data.path());
    description.values = serde_json::from_slice(&tag.read(0..tag.bytes.min(MAX_TAG_BYTES))?)
        .map_err(|error| tag.fault(format!("names no format ({error})")))?;
    Scheme::from_description(&description)
}

impl StoredMatrix {
    /// The codes first.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.parts.iter().chain(&self.tag).chain(&self.input_scale)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.tensors().map(|tensor| tensor.bytes).sum()
    }

    /// NVFP4's block scales.
    pub(super) fn nvfp4_scales(&self) -> Option<&Tensor> {
        (self.header.scheme == Scheme::Nvfp4).then(|| &self.parts[1])
    }

    /// NVFP4's global scales of the weights and of the input.
    pub(crate) fn global_scales(&self) -> Result<[Option<f32>; 2]> {
        let read = |tensor: &Tensor| {
            let stored = tensor.to_f32()?[0];
            let scale = self.storage.flip(stored);
            let checks = [stored, scale].into_iter().try_for_each(Nvfp4::check_global_scale);
            checks.map(|()| scale).map_err(|error| tensor.blame(error))
        };
        let weights = (self.header.scheme == Scheme::Nvfp4).then(|| read(&self.parts[2]));
        Ok([weights.transpose()?, self.input_scale.as_ref().map(read).transpose()?])
    }

    pub(crate) fn read(&self) -> Result<Quantized> {
        let (header, parts) = (&self.header, &self.parts);
        let [global, input_scale] = self.global_scales()?;
        let packed = match (self.storage.layout, header.scheme, global) {
            (.., Some(global)) => {
                let ((rows, columns), codes) = (header.shape, parts[0].read_all()?);
                Nvfp4::from_parts(rows, columns, codes, parts[1].read_all()?, global)
                    .map(Packed::Nvfp4)
            }
            (Layout::Bitsandbytes, Scheme::Blockwise(blocks), _) => {
                bitsandbytes::read(header, parts, blocks)?
            }
            (Layout::CompressedTensors, Scheme::Blockwise(blocks), _) => {
                compressed::read_int4(header, parts, blocks)?
            }
            (_, scheme, None) => {
                let data = parts.iter().map(Tensor::read_all).collect::<Result<_>>()?;
                scheme.join(header.shape, header.end_type, data)
            }
        };
        // Any code is valid, so the fault lies with the scales.
        let packed = packed.map_err(|error| parts.get(1).unwrap_or(&parts[0]).blame(error))?;
        Ok(Quantized { packed, input_scale })
    }
}
