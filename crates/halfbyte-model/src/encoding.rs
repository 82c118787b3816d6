//! Turns single matrices into codes.

use crate::Scheme;
use halfbyte::calibrate::{Feedback, Moments};
use halfbyte::format::{
    Blocks, Blockwise, FloatType, Ggml, Levels, Matrix, Mxfp4, Nvfp4, Packed, Q8_0,
};
use halfbyte::{Clip, Cpu, ScaleRule};

/// A scheme, and how its scales and codes are chosen.
#[derive(Debug, Clone, Copy, PartialEq)]
#[doc(hidden)]
pub struct Encoding {
    pub(crate) scheme: Scheme,
    pub(crate) rule: ScaleRule,
    pub(crate) clip: Option<Clip>,
}

/// The error feedback under which a matrix is rounded.
#[derive(Clone, Copy)]
pub(crate) struct Steering<'a> {
    pub(crate) feedback: &'a Feedback,
    /// Passes errors between rows too.
    pub(crate) across: Option<&'a Feedback>,
}

impl Encoding {
    /// With scale search and no clipping.
    pub(crate) fn plain(scheme: Scheme) -> Self {
        Self { scheme, rule: ScaleRule::Search, clip: None }
    }

    /// What a checkpoint has to say about the result.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// Encodes a matrix, and counts the values that were clipped. `group_max` is for NVFP4: see
    /// [`Nvfp4::encode_in_group`]. With `feedback`, the codes are calibrated.
    pub fn encode(
        &self,
        cpu: &Cpu,
        matrix: Matrix,
        group_max: f32,
        feedback: Option<&Feedback>,
    ) -> halfbyte::Result<(Packed, usize)> {
        self.encode_steered(
            cpu,
            matrix,
            group_max,
            feedback.map(|feedback| Steering { feedback, across: None }),
        )
    }

    pub(crate) fn encode_steered(
        &self,
        cpu: &Cpu,
        matrix: Matrix,
        group_max: f32,
        steering: Option<Steering>,
    ) -> halfbyte::Result<(Packed, usize)> {
        let (plain, outliers) = self.round(cpu, matrix, group_max)?;
        let packed = match steering {
            None => plain,
            Some(Steering { feedback, across: None }) => {
                feedback.refine(cpu, matrix, &plain, self.rule)?
            }
            Some(Steering { feedback, across: Some(across) }) => {
                feedback.refine_coupled(cpu, matrix, &plain, self.rule, across)?
            }
        };
        Ok((packed, outliers))
    }

    /// What [`encode`](Self::encode) needs to calibrate the layers that read one input.
    pub fn feedback(&self, cpu: &Cpu, moments: &Moments) -> halfbyte::Result<Feedback> {
        Feedback::new(cpu, moments, self.searched_block(moments.columns()))
    }

    /// The length of the blocks whose scales calibration chooses anew. Ranges that are clipped,
    /// very long or shared among rows stay as they would be without calibration.
    pub(crate) fn searched_block(&self, columns: usize) -> Option<usize> {
        let block = match self.scheme {
            Scheme::Ggml(kind) => kind.group_len(),
            scheme => scheme.block_len(),
        };
        let is_searched = block <= Feedback::LONGEST_BLOCK && columns.is_multiple_of(block);
        (is_searched && self.clip.is_none()).then_some(block)
    }

    /// Whether each row gets the same codes whichever rows are encoded with it.
    pub(crate) fn is_rowwise(&self, columns: usize) -> bool {
        self.clip.is_none() && columns.is_multiple_of(self.scheme.block_len())
    }

    fn round(
        &self,
        cpu: &Cpu,
        matrix: Matrix,
        group_max: f32,
    ) -> halfbyte::Result<(Packed, usize)> {
        let in_blocks = |blocks| {
            let (matrix, outliers) = Blockwise::encode(cpu, matrix, blocks, self.rule, self.clip)?;
            Ok((Packed::Blockwise(matrix), outliers))
        };
        match self.scheme {
            Scheme::Nvfp4 => {
                Ok((Packed::Nvfp4(Nvfp4::encode_in_group(cpu, matrix, self.rule, group_max)?), 0))
            }
            Scheme::Mxfp4 => Ok((Packed::Mxfp4(Mxfp4::encode(cpu, matrix, self.rule)?), 0)),
            Scheme::Q8_0 => Ok((Packed::Q8_0(Q8_0::encode(cpu, matrix)?), 0)),
            Scheme::Ggml(kind) => {
                Ok((Packed::Ggml(Ggml::encode(cpu, matrix, kind, self.rule)?), 0))
            }
            Scheme::Q4_0 => in_blocks(Blocks::new(Levels::Q4_0)),
            Scheme::Blockwise(blocks) => in_blocks(blocks),
        }
    }

    /// The type in which the ends of ranges are stored, for weights of type `source`.
    pub(crate) fn end_type(&self, source: FloatType) -> FloatType {
        match self.scheme {
            Scheme::Blockwise(blocks) => Blockwise::end_type_for(blocks, self.rule, source),
            Scheme::Nvfp4 | Scheme::Mxfp4 | Scheme::Q8_0 | Scheme::Q4_0 | Scheme::Ggml(_) => source,
        }
    }
}
