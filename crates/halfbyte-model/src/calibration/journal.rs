//! What a pass over the layers leaves in lasting work, so that another can go on from there.

use super::rounding::Rounded;
use crate::Result;
use crate::architecture::ProductId;
use crate::checkpoint::Quantized;
use crate::decoder::{Loader, Pass};
use crate::work::Work;
use bytemuck::{cast_slice, pod_collect_to_vec};

#[derive(Clone, Copy)]
pub(super) struct Journal<'a> {
    pub(super) work: &'a Work,
    /// What the names of its entries start with.
    pub(super) name: &'a str,
}

/// A rounded product, as the parts of an entry.
#[derive(Default)]
pub(super) struct Record(Vec<Vec<u8>>);

impl Journal<'_> {
    /// Notes that the passes are about to enter `layer`.
    pub(super) fn save<'p>(
        self,
        layer: usize,
        finished: &[ProductId],
        passes: impl Iterator<Item = &'p Pass<'p>>,
    ) -> Result<()> {
        if !self.work.is_lasting() {
            return Ok(());
        }
        let numbers = [layer].into_iter().chain(finished.iter().map(|id| id.0));
        let numbers = Vec::from_iter(numbers.map(|number| number as u64));
        let mut parts = vec![cast_slice(&numbers)];
        for stream in passes.flat_map(Pass::stream) {
            parts.push(cast_slice(stream));
        }
        self.work.put(&format!("{}-streams", self.name), &parts)
    }

    /// Puts the passes where they were saved. Returns their next layer, and the finished products.
    pub(super) fn restore<'p, 'q: 'p>(
        self,
        passes: impl Iterator<Item = &'p mut Pass<'q>>,
    ) -> Result<(usize, Vec<ProductId>)> {
        let Some(parts) = self.get("streams")? else { return Ok((0, vec![])) };
        for (pass, parts) in passes.zip(parts[1..].chunks(2)) {
            pass.set_stream([&pod_collect_to_vec(&parts[0]), &pod_collect_to_vec(&parts[1])]);
        }
        let numbers: Vec<u64> = pod_collect_to_vec(&parts[0]);
        Ok((numbers[0] as usize, numbers[1..].iter().map(|&id| ProductId(id as usize)).collect()))
    }

    pub(super) fn add(self, loader: Loader, record: &mut Record, rounded: &Rounded) {
        let scheme = loader.plan.scheme(rounded.matrix.weight);
        if !self.work.is_lasting() {
            return;
        }
        record.0.push(rounded.remark.clone().unwrap_or_default().into());
        if let Some((Quantized { packed, input_scale }, scheme)) =
            rounded.quantized.as_ref().zip(scheme)
        {
            record.0.push(cast_slice(input_scale.as_slice()).into());
            record.0.extend(scheme.split(packed).into_iter().map(|(_, bytes)| bytes));
        }
    }

    /// `outliers` counts the product's weights that were clipped.
    pub(super) fn put(self, id: ProductId, record: &Record, outliers: usize) -> Result<()> {
        if !self.work.is_lasting() {
            return Ok(());
        }
        let outliers = (outliers as u64).to_ne_bytes();
        let parts =
            Vec::from_iter([&outliers[..]].into_iter().chain(record.0.iter().map(Vec::as_slice)));
        self.work.put(&format!("{}-{}", self.name, id.0), &parts)
    }

    pub(super) fn has(self, id: ProductId) -> Result<bool> {
        Ok(self.work.is_lasting() && self.work.has(&format!("{}-{}", self.name, id.0))?)
    }

    /// The matrices of a finished product.
    pub(super) fn read(self, loader: Loader, id: ProductId) -> Result<Vec<Rounded>> {
        let mut parts = self.work.require(&format!("{}-{}", self.name, id.0))?.into_iter();
        let mut next = || parts.next().unwrap_or_default();
        loader
            .plan
            .count_outliers(pod_collect_to_vec::<_, u64>(&next()).iter().sum::<u64>() as usize);
        let mut all = Vec::new();
        for &matrix in &loader.spec.products[id.0].matrices {
            let remark = String::from_utf8(next()).ok().filter(|remark| !remark.is_empty());
            let mut quantized = None;
            if let Some(header) = loader.plan.header(matrix.weight, matrix.member) {
                let input_scale = pod_collect_to_vec(&next()).pop();
                let data = header
                    .scheme
                    .parts(header.shape, header.end_type)
                    .iter()
                    .map(|_| next())
                    .collect();
                let packed = header.scheme.join(header.shape, header.end_type, data)?;
                quantized = Some(Quantized { packed, input_scale });
            }
            all.push(Rounded::new(loader, matrix, quantized, remark)?);
        }
        Ok(all)
    }

    fn get(self, entry: &str) -> Result<Option<Vec<Vec<u8>>>> {
        if self.work.is_lasting() {
            self.work.get(&format!("{}-{entry}", self.name))
        } else {
            Ok(None)
        }
    }
}
