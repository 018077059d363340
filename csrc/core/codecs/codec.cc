#include "core/codecs/codec.h"

namespace pdc {

Table<std::function<std::unique_ptr<Codec>(const CodecSetup&)>>& codecs() {
  static std::decay_t<decltype(codecs())> all("codec");
  return all;
}

std::vector<CodecSetup> CodecSetup::all_in(const Spec& spec) {
  std::vector<CodecSetup> all;
  for (const Spec& bucket : spec["shapes"].items()) {
    all.push_back(
        {spec["name"].text(), spec["setting"].number(), size_t(spec["members"].whole()), {}});
    for (const Spec& each : bucket.items()) {
      all.back().shapes.push_back({size_t(each["rows"].whole()), size_t(each["columns"].whole()),
                                   each["momentum"].single(), each["kept"].single()});
    }
  }
  return all;
}

void CodecSetup::require_fit(const Tensors& tensors) const {
  for (size_t i = 0; i < tensors.size(); ++i) {
    require_declared_size(tensors[i].count() == shapes.at(i).count());
  }
}

std::pair<size_t, std::vector<size_t>> codec_sizes(const std::vector<CodecSetup>& buckets) {
  std::pair<size_t, std::vector<size_t>> sizes;
  for (const CodecSetup& setup : buckets) {
    const std::unique_ptr<Codec> codec = make_codec(setup);
    sizes.first += codec->state_size();
    sizes.second.push_back(codec->packed_bytes());
  }
  return sizes;
}

std::vector<StatePiece> codec_pieces(const std::vector<CodecSetup>& buckets, size_t member) {
  std::vector<StatePiece> pieces;
  size_t tensors = 0, floats = 0;
  for (const CodecSetup& setup : buckets) {
    const std::unique_ptr<Codec> codec = make_codec(setup);
    for (StatePiece piece : codec->pieces(member)) {
      piece.tensor += tensors;
      piece.place += floats;
      pieces.push_back(piece);
    }
    tensors += setup.shapes.size();
    floats += codec->state_size();
  }
  return pieces;
}

}  // namespace pdc
