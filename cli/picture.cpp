#include "picture.hpp"

#include <algorithm>
#include <array>

#include "core/text.hpp"

namespace fusemm::cli {
namespace {

constexpr int kMargin = 20;
constexpr int kBoxWidth = 170;
constexpr int kBoxHeight = 36;
constexpr int kBoxPitchX = 190;
constexpr int kBoxPitchY = 60;
constexpr int kCellWidth = 28;
constexpr int kCellHeight = 20;
constexpr int kLetterWidth = 7;
constexpr std::string_view kBackdrop =
    "<style>.title { font-size: 13px; font-weight: bold }</style>\n"
    "<rect width='100%' height='100%' fill='white'/>\n";

std::string escaped(std::string_view words) {
  return join(printable(words), "", [](char letter) {
    return letter == '<' || letter == '>' || letter == '&' ? text("&#{};", int{letter})
                                                           : std::string(1, letter);
  });
}

/// Pale, and unlike that of the next few cores.
std::string color_of(int core) {
  return text("rgb({},{},{})", 255 - core * 47 % 100, 155 + core * 29 % 100, 155 + (50 + core * 71) % 100);
}

/// Parts are added one below the other.
class Canvas {
 public:
  void add_title(std::string_view title) {
    height_ += 2 * kMargin;
    body_ += text("<text x='{}' y='{}' class='title'>{}</text>\n", kMargin, height_ - 12, escaped(title));
    width_ = std::max(width_, kMargin + kLetterWidth * static_cast<int>(title.size()));
  }

  /// Each node stands in the row above its first user. Constants and broadcasts get no box.
  void add_graph(const ir::Graph& graph) {
    std::vector<NodeBox> boxes = boxes_of(graph);
    int top = 0;
    for (std::size_t index = boxes.size(); index-- > 0;) {
      top = std::max(top, boxes[index].height);
      for (const int source : boxes[index].sources)
        boxes[source].height = std::max(boxes[source].height, boxes[index].height + 1);
    }
    std::vector<int> used(top + 1);
    for (NodeBox& box : boxes) {
      box.x = kMargin + kBoxPitchX * used[box.height]++;
      box.y = height_ + kBoxPitchY * (top - box.height);
      width_ = std::max(width_, box.x + kBoxPitchX);
      for (const int source : box.sources) add_edge(boxes[source], box);
    }
    for (const NodeBox& box : boxes) {
      body_ += text("<rect x='{}' y='{}' width='{}' height='{}' rx='5' fill='{}' stroke='#555'/>", box.x,
                    box.y, kBoxWidth, kBoxHeight, box.color);
      add_label(box.x + kBoxWidth / 2, box.y + 15, box.name);
      add_label(box.x + kBoxWidth / 2, box.y + 29, box.type);
    }
    height_ += kBoxPitchY * (top + 1);
  }

  void add_tiles(const TileMap& map) {
    const std::int64_t rows = std::min(map.rows, TileMap::kMostTiles);
    const std::int64_t columns = std::min(map.columns, TileMap::kMostTiles);
    add_title(rows == map.rows && columns == map.columns
                  ? map.title
                  : text("{}; the first {}x{} are shown", map.title, rows, columns));
    int cell_width = kCellWidth;
    for (const TileMap::Portion& portion : map.portions)
      cell_width = std::max(cell_width, kCellWidth * std::min(portion.parts, 3));
    for (const TileMap::Portion& portion : map.portions) {
      const int x = kMargin + cell_width * static_cast<int>(portion.column);
      const int y = height_ + kCellHeight * static_cast<int>(portion.row);
      const double width = (cell_width - 2.0) / portion.parts;
      body_ += text(
          "<rect class='tile' x='{:.2f}' y='{}' width='{:.2f}' height='{}' fill='{}'>"
          "<title>tile {},{} part {} of {}: {}</title></rect>",
          x + width * portion.part, y, width, kCellHeight - 1, color_of(portion.core), portion.row,
          portion.column, portion.part + 1, portion.parts, portion.core);
      if (portion.parts <= 3)
        add_label(x + static_cast<int>(width * (portion.part + 0.5)), y + 14, std::to_string(portion.core));
    }
    width_ = std::max(width_, 2 * kMargin + cell_width * static_cast<int>(columns));
    height_ += kCellHeight * static_cast<int>(rows);
  }

  [[nodiscard]] std::string svg() const {
    return text(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{}' height='{}' font-family='sans-serif' "
        "font-size='11'>\n"
        "{}{}</svg>\n",
        width_, height_ + kMargin, kBackdrop, body_);
  }

 private:
  struct NodeBox {
    std::string name;
    std::string type;
    std::string_view color;
    std::vector<int> sources;
    int height = 0;  ///< In rows above the lowest.
    int x = 0;
    int y = 0;
  };

  static std::vector<NodeBox> boxes_of(const ir::Graph& graph) {
    // In the order of ir::OpKind.
    constexpr std::array<std::string_view, 9> kColors = {
        "#dbeafe", "#fdba74", "#f3f4f6", "#fef08a", "#dcfce7", "#f5d0fe", "#f5d0fe", "#dcfce7", "#ffffff"};
    static_assert(kColors.size() == static_cast<int>(ir::OpKind::annotation) + 1);
    constexpr int kNoBox = -1;
    std::vector<NodeBox> boxes;
    std::vector<int> box_of;
    const auto add = [&](std::string name, const ir::Node& node, std::string_view color,
                         std::span<const ir::NodeId> operands) {
      NodeBox box{std::move(name), text("{} {}", to_string(node.dtype), to_string(node.shape)), color};
      for (const ir::NodeId operand : operands) {
        if (box_of[operand] != kNoBox) box.sources.push_back(box_of[operand]);
      }
      boxes.push_back(std::move(box));
      return static_cast<int>(boxes.size()) - 1;
    };
    for (const ir::Node& node : graph.nodes) {
      const ir::OpInfo& op = ir::info(node.op);
      const bool is_argument = node.op == ir::Op::input || node.op == ir::Op::scalar;
      if (node.op == ir::Op::constant) {
        box_of.push_back(kNoBox);
      } else if (node.op == ir::Op::expand ||
                 (op.kind == ir::OpKind::layout && op.operands == 1 && box_of[node.operands[0]] == kNoBox)) {
        box_of.push_back(box_of[node.operands[0]]);
      } else {
        box_of.push_back(
            add(is_argument ? graph.argument_names[argument_position(node)] : std::string(op.name), node,
                kColors[static_cast<int>(op.kind)], operands_of(node)));
      }
    }
    for (std::size_t index = 0; index < graph.results.size(); ++index) {
      add(text("result {}", index), graph.nodes[graph.results[index]], kColors[0],
          {&graph.results[index], 1});
    }
    return boxes;
  }

  /// One that skips rows swings out, past the boxes between.
  void add_edge(const NodeBox& from, const NodeBox& to) {
    const int swing = from.height - to.height > 1 ? kBoxWidth * 3 / 4 : 0;
    const int x1 = from.x + kBoxWidth / 2;
    const int x2 = to.x + kBoxWidth / 2;
    const int y1 = from.y + kBoxHeight;
    body_ += text("<path d='M{},{} C{},{} {},{} {},{}' fill='none' stroke='#888'/>\n", x1, y1, x1 + swing,
                  y1 + 12, x2 + swing, to.y - 12, x2, to.y);
  }

  void add_label(int x, int y, std::string_view words) {
    body_ += text("<text x='{}' y='{}' text-anchor='middle'>{}</text>\n", x, y, escaped(words));
  }

  std::string body_;
  int width_ = 0;
  int height_ = 0;
};

}  // namespace

std::string draw(const ir::Graph& graph, const std::vector<TileMap>& maps) {
  Canvas canvas;
  canvas.add_title("Graph");
  canvas.add_graph(graph);
  for (const TileMap& map : maps) canvas.add_tiles(map);
  return canvas.svg();
}

bool is_drawn(std::string_view contents) {
  return contents.starts_with("<svg ") && contents.substr(contents.find('\n') + 1).starts_with(kBackdrop);
}

}  // namespace fusemm::cli
