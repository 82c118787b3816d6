//! A tap that keeps what passes it, and loads each product just before its use.

use super::{Loader, Model, Tap};
use crate::Result;
use crate::architecture::{NormId, ProductId};
use halfbyte::linear::Routing;
use std::collections::BTreeMap;

/// The inputs of one layer's products and norms, by their indices.
#[derive(Default)]
pub(crate) struct Recording {
    pub(crate) products: BTreeMap<usize, Vec<f32>>,
    pub(crate) norms: BTreeMap<usize, Vec<f32>>,
    pub(crate) routing: Routing,
}

pub(crate) struct Recorder<'a> {
    pub(crate) loader: Loader<'a>,
    /// Without one, it only loads.
    pub(crate) recording: Option<&'a mut Recording>,
}

impl Tap for Recorder<'_> {
    fn before(
        &mut self,
        model: &Model,
        id: ProductId,
        input: &[f32],
        routing: Option<&Routing>,
    ) -> Result<()> {
        if model.products[id.0].get().is_none() {
            let layers = self.loader.product(&model.spec.products[id.0])?;
            model.products[id.0].get_or_init(|| layers);
        }
        if let Some(recording) = &mut self.recording {
            recording.products.insert(id.0, input.into());
            routing.inspect(|routing| recording.routing.clone_from(routing));
        }
        Ok(())
    }

    fn before_norm(&mut self, norm: NormId, input: &[f32]) {
        if let Some(recording) = &mut self.recording {
            recording.norms.insert(norm.0, input.into());
        }
    }
}
