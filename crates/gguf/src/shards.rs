//! Models in several files, named as in `model-00002-of-00003.gguf`. The first holds the metadata.

use std::path::Path;

use crate::Gguf;
use crate::error::{Error, Result};

/// Far more than any published model has, and fewer than the mappings that a process may have.
const MAX_SHARDS: usize = 4096;

/// The names of all the shards, in order, if this is the name of one.
pub fn names(name: &str) -> Option<Vec<String>> {
    let (stem, extension) = name.rsplit_once('.')?;
    let (rest, count) = stem.rsplit_once("-of-")?;
    let (prefix, number) = rest.rsplit_once('-')?;
    let parse = |digits: &str| digits.parse::<usize>().ok().filter(|_| digits.len() == 5);
    let (number, count) = (parse(number)?, parse(count)?);
    let name = |number| format!("{prefix}-{number:05}-of-{count:05}.{extension}");
    ((1..=count).contains(&number) && count <= MAX_SHARDS).then(|| (1..=count).map(name).collect())
}

pub(crate) fn count(file: &Gguf) -> Result<usize> {
    Ok(file.integer("split.count")?.unwrap_or(1).max(1))
}

/// Opens the whole set that the file at `path` belongs to.
pub(crate) fn open_all(path: &Path, count: usize) -> Result<Gguf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let Some(names) = names(&name).filter(|names| names.len() == count) else {
        let problem = format!(
            "it is one of {count}, whose names must run from NAME-00001-of-{count:05}.gguf; \
             rename them, or join them with `llama-gguf-split --merge`"
        );
        return Err(Error::Shard { name, problem });
    };
    let open = |name: String| match Gguf::open_one(&path.with_file_name(&name)) {
        Ok(shard) => Ok((name, shard)),
        Err(Error::Io(error)) if error.kind() == std::io::ErrorKind::NotFound => {
            Err(Error::Shard { name, problem: format!("it is missing; put all {count} shards in one folder") })
        }
        Err(error) => Err(Error::InShard { name, cause: error.into() }),
    };
    join(names.into_iter().map(open).collect::<Result<_>>()?)
}

/// Makes one model of named shards, in order. There is at least one.
pub fn join(shards: Vec<(String, Gguf)>) -> Result<Gguf> {
    let (total, mut shards) = (shards.len(), shards.into_iter());
    let (first_name, mut whole) = shards.next().ok_or(Error::NotGguf("it has no shards"))?;
    let foreign = |name: &str, sign: String| Error::Shard {
        name: name.into(),
        problem: format!("it does not belong with the others, since {sign}; download it again"),
    };
    let tensors = whole.integer("split.tensors.count")?;
    let check = |name: &str, shard: &Gguf, number: usize| {
        let (stated_number, stated_total) = (shard.integer("split.no")?.unwrap_or(0), count(shard)?);
        if (stated_number, stated_total) != (number, total) {
            return Err(foreign(
                name,
                format!("it calls itself number {} of {stated_total}", stated_number.saturating_add(1)),
            ));
        }
        if shard.integer("split.tensors.count")? != tensors {
            return Err(foreign(name, format!("its model has another number of tensors than that of {first_name}")));
        }
        Ok(())
    };
    check(&first_name, &whole, 0)?;
    for (number, (name, shard)) in (1..).zip(shards) {
        check(&name, &shard, number)?;
        whole.append(shard).map_err(|tensor| foreign(&name, format!("an earlier one also has {tensor:?}")))?;
    }
    match (tensors.filter(|_| total > 1), whole.tensors().len()) {
        (Some(expected), found) if expected != found => {
            Err(Error::Malformed(format!("its shards hold {found} tensors, and should hold {expected}")))
        }
        _ => Ok(whole),
    }
}
