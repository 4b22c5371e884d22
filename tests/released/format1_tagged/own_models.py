from embedding_assets.plugins import Captioner, TextEncoder


class Corner(Captioner):
    def generate(self, model, images, prompts):
        return [f"a corner of red {image.getpixel((0, 0))[0]}" for image in images]


class Length(TextEncoder):
    def encode(self, model, texts):
        return [[len(text), sum(text.encode()) % 251] for text in texts]
