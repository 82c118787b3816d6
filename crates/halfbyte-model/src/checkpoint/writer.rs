//! Writes files of tensors whose headers are known in advance, a piece at a time.

use super::{Entry, INDEX_FILE, SINGLE_FILE};
use crate::Result;
use crate::error::IoContext;
use serde_json::{Map, Value, json};
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

/// Fills a new checkpoint.
pub(crate) struct Writer {
    folder: PathBuf,
    /// Where the folder will end up, which is the place that errors name.
    destination: PathBuf,
    shards: Vec<PathBuf>,
    /// The shard that was written last. There may be more shards than a process has handles.
    open: Option<(usize, File)>,
    /// Each tensor's shard, and its place there.
    places: HashMap<String, (usize, Range<u64>)>,
    written: u64,
}

impl Writer {
    /// Starts shards of at most `shard_bytes`, though a bundle of entries is never divided.
    pub(crate) fn create(
        folder: PathBuf,
        destination: &Path,
        bundles: Vec<Vec<Entry>>,
        shard_bytes: u64,
    ) -> Result<Self> {
        fs::create_dir(&folder).writing(destination)?;
        let mut writer = Self {
            folder,
            destination: destination.into(),
            shards: vec![],
            open: None,
            places: HashMap::new(),
            written: 0,
        };
        let total: u64 = bundles.iter().flatten().map(Entry::bytes).sum();
        let shards = divide(bundles, shard_bytes);
        let mut homes = Map::new();
        let count = shards.len();
        for (number, entries) in (1..).zip(shards) {
            let name = match count {
                1 => SINGLE_FILE.into(),
                _ => format!("model-{number:05}-of-{count:05}.safetensors"),
            };
            homes.extend(entries.iter().map(|entry| (entry.name.clone(), json!(name))));
            writer.start_shard(&name, entries)?;
        }
        if count > 1 {
            let index = json!({"metadata": {"total_size": total}, "weight_map": homes});
            writer.add_json(INDEX_FILE, &index)?;
        }
        Ok(writer)
    }

    /// Starts one file of `size` bytes, in which the caller has placed the tensors.
    pub(crate) fn single(
        path: &Path,
        destination: &Path,
        header: &[u8],
        places: impl Iterator<Item = (String, Range<u64>)>,
        size: u64,
    ) -> Result<Self> {
        let mut file = File::create(path).writing(destination)?;
        file.write_all(header).and_then(|()| file.set_len(size)).writing(destination)?;
        let places = places.map(|(name, range)| (name, (0, range))).collect();
        let folder = PathBuf::new();
        let destination = destination.into();
        Ok(Self {
            folder,
            destination,
            shards: vec![path.into()],
            open: Some((0, file)),
            places,
            written: 0,
        })
    }

    fn start_shard(&mut self, name: &str, mut entries: Vec<Entry>) -> Result<()> {
        // The widest types come first, so that every tensor is aligned for readers that map it.
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.dtype.bitsize()));
        let mut header = json!({"__metadata__": {"format": "pt"}});
        let mut ranges = Vec::new();
        let mut end = 0;
        for entry in &entries {
            let offsets = [end, end + entry.bytes()];
            header[&entry.name] =
                json!({"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets});
            ranges.push(offsets);
            end = offsets[1];
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let start = 8 + header.len() as u64;
        for (entry, [from, to]) in entries.into_iter().zip(ranges) {
            self.places.insert(entry.name, (self.shards.len(), start + from..start + to));
        }
        self.create_file(name, &[&(start - 8).to_le_bytes(), &*header].concat())?;
        self.shards.push(self.folder.join(name));
        Ok(())
    }

    /// Writes some bytes of the tensor `name`. Each of its bytes must be written once.
    pub(crate) fn write(&mut self, name: &str, offset: usize, bytes: &[u8]) -> Result<()> {
        let (shard, place) = self.places.get(name).expect("the tensor was declared");
        let start = place.start + offset as u64;
        assert!(start + bytes.len() as u64 <= place.end, "`{name}` is too short");
        let file = match &mut self.open {
            Some((open, file)) if open == shard => file,
            other => {
                let file = reopen(&self.shards[*shard]).writing(&self.destination)?;
                &mut other.insert((*shard, file)).1
            }
        };
        self.written += bytes.len() as u64;
        let written = file.seek(SeekFrom::Start(start)).and_then(|_| file.write_all(bytes));
        written.writing(&self.destination)
    }

    pub(crate) fn add_json(&self, name: &str, value: &Value) -> Result<()> {
        self.add_file(name, format!("{value:#}\n").as_bytes())
    }

    pub(crate) fn add_file(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.create_file(name, bytes)?.sync_all().writing(&self.destination)
    }

    fn create_file(&self, name: &str, bytes: &[u8]) -> Result<File> {
        let mut file = File::create(self.folder.join(name)).writing(&self.destination)?;
        file.write_all(bytes).writing(&self.destination)?;
        Ok(file)
    }

    /// Waits until the data is on disk, where some systems first notice that it is full.
    /// The size of the tensors.
    pub(crate) fn tensor_bytes(&self) -> u64 {
        self.places.values().map(|(_, place)| place.end - place.start).sum()
    }

    /// What the files will still grow by.
    pub(crate) fn pending_bytes(&self) -> u64 {
        let mut ends = vec![0; self.shards.len()];
        self.places.values().for_each(|(shard, place)| ends[*shard] = place.end.max(ends[*shard]));
        let size = |path| fs::metadata(path).map_or(0, |file| file.len());
        self.shards.iter().zip(ends).map(|(path, end)| end.saturating_sub(size(path))).sum()
    }

    pub(crate) fn finish(self) -> Result<()> {
        assert_eq!(self.written, self.tensor_bytes(), "a tensor is unwritten");
        let sync = |shard: &PathBuf| reopen(shard)?.sync_all();
        self.shards.iter().try_for_each(sync).writing(&self.destination)
    }
}

fn reopen(path: &Path) -> std::io::Result<File> {
    File::options().write(true).open(path)
}

fn divide(bundles: Vec<Vec<Entry>>, shard_bytes: u64) -> Vec<Vec<Entry>> {
    let mut shards = Vec::<Vec<Entry>>::new();
    let mut filled = 0;
    for bundle in bundles {
        let bytes: u64 = bundle.iter().map(Entry::bytes).sum();
        match shards.last_mut() {
            Some(shard) if filled + bytes <= shard_bytes => shard.extend(bundle),
            _ => {
                shards.push(bundle);
                filled = 0;
            }
        }
        filled += bytes;
    }
    shards
}
